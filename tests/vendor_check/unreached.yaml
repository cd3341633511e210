# Uses that a pinned release cannot serve, by the reason why no run of Reprise gets to them.
# Each is a pattern for `FILE NAME PROBLEM`.
MindSpeed's FP8 and its quantised optimizer are never switched on:
  - mindspeed/te/pytorch/fp8/*
  - mindspeed/core/optimizer/low_precision/*
Of MindSpeed, only the layers of text models are used:
  - mindspeed/training.py torch_npu.npu.FloatTensor *
  - mindspeed/core/ssm/* operators.*
  - mindspeed/mindspore/*
Only quantised models use these types and operators:
  - "* torch_npu.float[48]_* is not there"
  - "* torch_npu.hifloat8 is not there"
  - mindspeed/core/transformer/moe/grouped_matmul_util.py torch_npu.npu_*mx_quant is not there
  - "* torch_npu.npu_grouped_matmul is called wrongly: * 'scale_dtype'"
  - "* torch_npu.npu_grouped_matmul_swiglu_quant_v2 *"
  - sglang/srt/layers/quantization/gguf.py *
MindSpeed-MM's AscendC kernels are not used:
  - mindspeed_mm/fsdp/ops/gdn/flash_* operators.*
