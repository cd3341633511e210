from hypothesis import strategies as st

from reprise.engines.trainers.micro_batches import PromptGroup, Response

_tokens = st.lists(st.integers(1, 99), min_size=1, max_size=12)
_responses = st.builds(Response, _tokens, st.integers(0, 999))
batches_of_groups = st.lists(
    st.builds(PromptGroup, _tokens, st.lists(_responses, min_size=1, max_size=5)), min_size=1, max_size=5
)
