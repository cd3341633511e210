# What the Qwen3 recipes assume until the site file says otherwise.
pool:
  accelerator: npu
  timeout_seconds: 3600
