from hypothesis import strategies as st

from reprise.engines.rl.micro_batches import Answer, Tree

_tokens = st.lists(st.integers(1, 99), min_size=1, max_size=12)
_answers = st.builds(Answer, _tokens, st.integers(0, 999))
forests = st.lists(st.builds(Tree, _tokens, st.lists(_answers, min_size=1, max_size=5)), min_size=1, max_size=5)
