"""The parts of vLLM that the plugin uses. They are checked at every start, and by tests against vLLM's releases."""

import os

TESTED_VERSION = "0.26.0"

HOOKS = {
    "vllm.engine.arg_utils": ["EngineArgs.create_engine_config"],
    "vllm.v1.worker.worker_base": ["WorkerWrapperBase.init_device"],
    "vllm.v1.worker.gpu_worker": ["request_memory", "Worker.compile_or_warm_up_model", "Worker.get_model"],
    "vllm.v1.metrics.loggers": ["StatLoggerBase.record", "load_stat_logger_plugin_factories"],
    "vllm._custom_ops": ["cutlass_scaled_mm"],
}
"""The attributes that must exist, by module."""

FLASH_ATTENTION = "vllm.v1.attention.backends.flash_attn"

STATS = ("num_generation_tokens", "time_to_first_tokens_iter", "inter_token_latencies_iter")
"""Fields of ``IterationStats``."""

ENTRY_POINTS = """\
[vllm.general_plugins]
cotenant = cotenant_adapters.vllm_plugin:register

[vllm.stat_logger_plugins]
cotenant = cotenant_adapters.vllm_tokens:TokenLogger
"""


def wants_own_attention() -> bool:
    return os.environ.get("COTENANT_OWN_ATTENTION") != "0"


def is_batch_invariant() -> bool:
    """Return whether vLLM promises answers that do not depend on the batch, which only its own kernels give."""
    return os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0"
