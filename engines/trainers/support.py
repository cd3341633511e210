# ruff: noqa
from reprise.engines.models.config import require_tensors
from reprise.engines.trainers.backends import TRAINERS, require_settings

model_config_for = lambda t, f: TRAINERS[t.backend].read_model(f)
require_transformers = lambda t, r: TRAINERS[t.backend].require_transformers(r)
require_trained_parts = lambda t, m: TRAINERS[t.backend].require_trained_parts(t, m)
checkpoint_bytes = lambda t, m, p: TRAINERS[t.backend].checkpoint_bytes(t, m, p)
