from reprise.engines.rewards.builtin.label import label_key as label_key
