# What an Ascend set adds for FSDP: MindSpeed-MM, with only what its models import.
format: 1
# The transformers that FSDP is tested with. The pins of MindSpeed-MM and of vllm-ascend give way.
pinned: [accelerate==1.16.0, transformers==5.12.1]
steps:
  # The branch for Megatron-core 0.16 has no `mindspeed.fsdp`.
  - name: MindSpeed at commit 57a33053 of its branch 26.1.0_core_r0.12.1
    wheels: [mindspeed]
    # The folder may have that branch's wheel too, whose release is higher.
    run: [uv pip install --no-index --no-build --no-deps mindspeed==0.12.1]
    installs: [mindspeed==0.12.1]
  - name: MindSpeed-MM at its tag v26.1.0
    wheels: [mindspeed-mm]
    installs: [mindspeed-mm==0.1]
imports: [accelerate, mindspeed.fsdp]
known_good: [mindspeed-mm]
