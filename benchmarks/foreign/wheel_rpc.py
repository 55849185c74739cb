"""torch's RPC suite, from the installed wheel, on 4 ranks of TensorPipe."""

from torch.testing._internal.distributed import rpc_utils
from torch.testing._internal.distributed.rpc import tensorpipe_rpc_agent_test_fixture as fixtures

globals().update(
    rpc_utils.generate_tests(
        "TensorPipe",
        fixtures.TensorPipeRpcAgentTestFixture,
        rpc_utils.GENERIC_TESTS + rpc_utils.TENSORPIPE_TESTS,
        __name__,
    )
)
