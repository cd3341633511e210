"""How SGLang starts on Ascend. `rollout.raw` can replace a flag that no recipe key sets."""


def flags(releases_memory: bool) -> list[str]:
    return [
        "--device=npu",
        "--attention-backend=ascend",
        "--page-size=128",
        # HCCL's buffers, the graphs and a bucket of an update come on top of this share.
        "--mem-fraction-static=0.75",
        *(["--enable-memory-saver"] if releases_memory else []),
    ]
