import os

# In every process, vLLM's CPU build would spend longer compiling its sampler than sampling.
os.environ["TORCH_COMPILE_DISABLE"] = "1"
