"""What vLLM's servers import before they are forked."""

import os
import sys
from unittest.mock import Mock

from tests.engine_rig.launcher import serve


def preload():
    import transformers  # noqa: F401
    import vllm.entrypoints.cli.serve  # noqa: F401
    from vllm.model_executor.models import registry

    if not os.environ["ON_GPU"]:  # there the child must not start CUDA
        from vllm_cpu_shim import context, recurrent

        context.install()
        recurrent.install()
        registry._run_in_subprocess = lambda inspect: inspect()
        # LLaVA imports this for another vision tower, and it needs torchvision, which we lack.
        sys.modules["transformers.models.pixtral.image_processing_pixtral"] = Mock()


if __name__ == "__main__":
    serve(preload)
