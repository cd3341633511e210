"""Images in data sets: how they may be given, what becomes of them, and which row a bad one is in."""

import base64
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from PIL import Image

from reprise.artifacts.data.tokens.tokenising import DatasetTokenizer
from reprise.artifacts.errors import InputError
from reprise.artifacts.recipe.sections.data import Data, TrainSource
from reprise.artifacts.recipe.sections.reward import Reward
from reprise.artifacts.store.workspace import Workspace
from reprise.tasks.checks.data import RecipeData
from tests.artifacts.data.sets import WORDS, dataset, examples, save_tokenizer
from tests.files import write_rows
from tests.pictures import noise

FIGURE = noise((64, 32))
START, PAD, END, VIDEO = range(len(WORDS), len(WORDS) + 4)


@pytest.fixture
def model(tmp_path):
    folder = save_tokenizer(tmp_path / "model")
    words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.add_special_tokens(["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"])
    words.save(str(folder / "tokenizer.json"))
    ids = {"vision_start_token_id": START, "image_token_id": PAD, "vision_end_token_id": END, "video_token_id": VIDEO}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_vl", **ids}))
    sizes = {"patch_size": 8, "merge_size": 2, "size": {"shortest_edge": 512, "longest_edge": 65536}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))
    return folder


def prepared(folder, model, content, text="say <image> 1", **settings):
    (folder / "a.png").write_bytes(content)
    data = Data(
        train={"path": str(write_rows(folder / "a.jsonl", [{"prompt": text, "answer": 1, "image": "a.png"}]))},
        **settings,
    )
    ((_, tokens),) = DatasetTokenizer(model, data, Workspace(folder)).of(dataset(data.train.path))
    (row,) = tokens.to_pylist()
    return row["token_ids"], Image.open(io.BytesIO(row["images"][0]))


def test_every_way_to_give_an_image_reads_alike(tmp_path):
    (tmp_path / "my figures").mkdir()
    (tmp_path / "my figures/a.png").write_bytes(FIGURE)
    parts = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Find x."}]}]
    rows = [
        {"problem": "<image>Find x.", "answer": 3, "images": [" my figures/a.png "]},
        {"problem": "Find x.", "answer": 3, "images": str(tmp_path / "my figures/a.png")},
        {"problem": parts, "answer": 3, "images": [{"image": f"file://{tmp_path}/my figures/a.png"}]},
        {"problem": "Find x.", "answer": 3, "images": f"data:image/png;base64,{base64.b64encode(FIGURE).decode()}"},
    ]
    (tmp_path / "a.csv").write_text("Problem,Answer,Images\nFind x.,3,['my figures/a.png']\n")
    # As verl prepares geo3k.
    verl = {"prompt": [{"role": "user", "content": "<image>Find x."}], "reward_model": {"ground_truth": "3"}}
    pq.write_table(pa.Table.from_pylist([verl | {"images": [{"bytes": FIGURE, "path": None}]}]), tmp_path / "a.parquet")
    files = [write_rows(tmp_path / "a.jsonl", rows), tmp_path / "a.csv", tmp_path / "a.parquet"]
    read = [(json.loads(row["messages"]), row["images"], row["answer"]) for file in files for row in examples(file)]
    assert read == [([{"role": "user", "content": "<image>Find x."}], [FIGURE], "3")] * 6
    assert "images" not in examples(files[2])[0]["columns"]


@pytest.mark.parametrize("cell", ["['a.png' 'b.png']", "['a.png', 'b.png']", '["a.png", "b.png"]'])
def test_a_list_of_paths_in_a_cell_as_numpy_python_and_json_write_it(tmp_path, cell):
    images = {"a.png": FIGURE, "b.png": noise((9, 9))}
    for name, content in images.items():
        (tmp_path / name).write_bytes(content)
    (row,) = examples(write_rows(tmp_path / "a.jsonl", [{"prompt": "?", "answer": 1, "images": cell}]))
    assert row["images"] == list(images.values())


def test_geometry3k_as_published_takes_its_instruction_from_a_template(tmp_path):
    row = {"images": [{"bytes": FIGURE, "path": None}], "problem": "<image>Find x.", "answer": r"\frac { 26 } { 3 }"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "train-00000-of-00001.parquet")
    (read,) = examples(tmp_path, prompt_template=r"{problem} Reason within <think> and </think>, then \boxed{}.")
    assert json.loads(read["messages"])[0]["content"].endswith(r"x. Reason within <think> and </think>, then \boxed{}.")
    assert (read["images"], read["answer"]) == ([FIGURE], row["answer"])


def test_paths_start_from_the_original_when_a_run_reads_its_copy(tmp_path):
    source = TrainSource(path=str(tmp_path / "data/part-*.jsonl"))
    assert source.model_copy(update=source.redirected_to(tmp_path / "copy")).image_folders(
        tmp_path / "copy/a/b.csv"
    ) == [tmp_path / "data/a", tmp_path / "data"]


def test_the_first_image_may_come_late_and_through_a_template(tmp_path):
    (tmp_path / "a.png").write_bytes(FIGURE)
    parts = [{"role": "user", "content": [{"type": "text", "text": "See "}, {"type": "image"}]}]
    rows = [{"prompt": "?", "answer": 1}] * 150 + [{"prompt": parts, "answer": 1, "image": "a.png"}]
    *_, last = examples(write_rows(tmp_path / "a.jsonl", rows), prompt_template="{prompt}!")
    assert (json.loads(last["messages"])[0]["content"], last["images"]) == ("See <image>!", [FIGURE])


def test_a_column_of_that_name_with_other_things_is_left_to_the_reward(tmp_path):
    (row,) = examples(
        write_rows(tmp_path / "a.jsonl", [{"prompt": "Why <image>?", "answer": 1, "image": "python:3.12"}])
    )
    assert (row["images"], json.loads(row["columns"])) == ([], {"image": "python:3.12"})


@pytest.mark.parametrize(
    ("text", "image", "problem"),
    [
        ("?", "gone.png", r"its image .*gone\.png is missing"),
        ("?", "half.png", r"its image half\.png is broken"),
        ("?", "a.jsonl", "is broken, too large, or none of PNG"),
        ("?", "https://example.invalid/a.png?key=secret", r"a\.png is a URL"),
        ("?", "half.jpg", "is broken"),
        ("?", "deep.png", "more than 8 bits"),
        ("?", "thin.png", "200 times as long"),
        ("?", 7, "must hold images"),
        ("<image><image>", "a.png", "`<image>` 2 times, but it has 1"),
        ("<image>", None, "`<image>` 1 times, but it has 0"),
    ],
)
def test_a_bad_image_names_its_row(tmp_path, text, image, problem):
    (tmp_path / "a.png").write_bytes(FIGURE)
    (tmp_path / "half.png").write_bytes(FIGURE[: len(FIGURE) // 2])
    (tmp_path / "half.jpg").write_bytes(noise((99, 99), kind="JPEG")[:-999])
    Image.new("I;16", (9, 9)).save(tmp_path / "deep.png")
    Image.new("RGB", (1, 201)).save(tmp_path / "thin.png")
    rows = [{"prompt": "?", "answer": 1, "images": "a.png"}, {"prompt": text, "answer": 1, "images": image}]
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{problem}"):
        examples(write_rows(tmp_path / "a.jsonl", rows))


def test_what_only_the_model_can_tell_names_its_row_too(tmp_path, model):
    with pytest.raises(InputError, match="line 1: its text has the tokens of more or fewer images"):
        prepared(tmp_path, model, FIGURE, "say <image> <|image_pad|>")
    (text_only := save_tokenizer(tmp_path / "other")).joinpath("config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(InputError, match="line 1: it has images, and the model takes none"):
        prepared(tmp_path, text_only, FIGURE)


def test_in_a_conversation_images_belong_before_the_first_reply_that_carries_loss(tmp_path, model):
    def tokens(later):
        turns = zip(["human", "gpt"] * 2, ["1", "2", later, "4"], strict=True)
        row = {"conversations": [{"from": speaker, "value": text} for speaker, text in turns], "image": "a.png"}
        read = dataset(write_rows(tmp_path / "a.jsonl", [row]), supervised=True)
        ((_, table),) = DatasetTokenizer(model, Data(train=read.source), Workspace(tmp_path)).of(read)
        return table.to_pylist()[0]

    (tmp_path / "a.png").write_bytes(FIGURE)
    row = tokens("3")
    assert row["token_ids"][2:-3] == [START, *[PAD] * 8, END] and len(row["images"]) == 1
    assert " ".join(WORDS[each] for each in row["response_ids"]) == "2 <end> <user> 3 <end> <assistant> 4 <end>"
    with pytest.raises(InputError, match="line 1: an image comes after the first reply"):
        tokens("<image> 3")


def test_an_image_gets_a_token_for_each_square_of_16_pixels(tmp_path, model):
    token_ids, image = prepared(tmp_path, model, FIGURE)
    assert token_ids[token_ids.index(START) : token_ids.index(END)] == [START, *[PAD] * 8]
    assert image.tobytes() == Image.open(io.BytesIO(FIGURE)).tobytes()
    token_ids, image = prepared(tmp_path, model, noise((640, 320)), max_image_tokens=8)
    assert (token_ids.count(PAD), image.size) == (8, (64, 32))


def test_a_photo_is_turned_upright_and_what_is_transparent_becomes_white(tmp_path, model):
    (turned := Image.Exif())[274] = 6
    assert prepared(tmp_path, model, noise((64, 32), kind="JPEG", exif=turned))[1].size == (32, 64)
    Image.new("RGBA", (32, 32)).save(clear := io.BytesIO(), "PNG")
    assert set(prepared(tmp_path, model, clear.getvalue())[1].tobytes()) == {255}


def test_the_same_words_with_another_figure_are_another_problem(tmp_path):
    rows = [{"problem": "Find x.", "answer": seed, "images": [noise((9, 9), seed)]} for seed in (1, 2, 1)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    _, problems = RecipeData(Data(train={"path": str(tmp_path / "a.parquet")}), []).audited(Reward(), None)
    assert [(each.kind, each.rows) for each in problems] == [("duplicate", 1)]
