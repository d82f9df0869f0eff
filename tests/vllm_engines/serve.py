"""vLLM's server. It starts three times as fast if no other process has to import vLLM again."""

from vllm.entrypoints.launchers.api_server.entry import main
from vllm.envs import environment_variables
from vllm.model_executor.models import registry

registry._run_in_subprocess = lambda inspect: inspect()
environment_variables["VLLM_WORKER_MULTIPROC_METHOD"] = lambda: "fork"
main()
