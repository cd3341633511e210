# What every Ascend set extends.
format: 1
torch_build: cpu
# It would overwrite triton-ascend's files.
excluded: [triton]
scripts:
  - /usr/local/Ascend/ascend-toolkit/set_env.sh
  - /usr/local/Ascend/nnal/atb/set_env.sh
script_arguments:
  # Otherwise it imports torch to find out, in every shell, and in KubeRay's small init container.
  /usr/local/Ascend/nnal/atb/set_env.sh: [--cxx_abi=1]
tools:
  - {name: curl and unzip, check: curl --version && unzip -v, fix: Install them}
  - name: a C++ compiler, with which MindSpeed compiles its operators at their first use
    check: c++ --version
    fix: Install g++
build_variables:
  # Without this, `import torch` loads torch_npu, which wants the driver.
  TORCH_DEVICE_BACKEND_AUTOLOAD: "0"
  # The toolkit's stand-ins for the driver's libraries. They must not be there at run time.
  LD_LIBRARY_PATH: /usr/local/Ascend/ascend-toolkit/latest/$(uname -m)-linux/devlib/linux/$(uname -m):${LD_LIBRARY_PATH:-}
steps:
  - name: torch's build and CANN's modules
    run:
      - >-
        python -c 'import sys, torch; sys.exit(torch.version.cuda and
        "error: torch_npu needs the CPU build of torch. Add an index or a folder of wheels that has it.")'
      # A job has a PYTHONPATH of its own, which hides what set_env.sh put there.
      - site=$(python -c 'import site; print(site.getsitepackages()[0])')
      - echo "${PYTHONPATH:-}" | tr ':' '\n' | sed -n '/^\/usr\/local\/Ascend\//p' > "$site/cann.pth"
  - name: MindSpeed at commit e4772499 of its branch core_r0.16.0
    wheels: [mindspeed]
    installs: [mindspeed==0.16.0]
# What wants a device at import is checked by its release alone.
imports: [ray, torch, torchvision, transformers, pyarrow, pydantic, scipy, math_verify]
known_good: [torch, torch-npu, triton-ascend, mindspeed, ray, megatron-core, transformers]
container:
  system_packages: [build-essential, cmake, curl, git, libnuma-dev, libsndfile1, patchelf, procps, unzip, wget]
