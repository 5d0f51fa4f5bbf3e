"""What the plugin tells the user about staged calls."""

import re
import unittest

from harness import EMULATED, main, mpirun

STAGED = {
    "MPI_Allgather": "is an intercommunicator",
    "MPI_Iscan": "lacks this operation on this datatype. Use",
    "MPI_Allreduce": "lacks this operation on this datatype. Use",
    "MPI_Ibcast": "holds host memory. Keep",
    "MPI_Bsend": "Use MPI_Send",
    "MPI_Recv": "Send it from GPU memory",
    "MPI_Put": "Put the window in GPU memory",
    "MPI_Pack": "not on one GPU. Put",
    "MPI_Pack_external": "Use MPI_Pack",
    "MPI_Reduce_local": "Put both there",
    "MPI_File_write_at": "Pass a host buffer",
}
HINT = "has passed no GPU pointer"
HOST_ONLY = "Communicators.ACollectiveDoesNotWaitForAnotherCommunicator"


class Report(unittest.TestCase):
    def printed(self, test, **variables):
        """What rank 0 prints in one test of staging_tests."""
        env = {**EMULATED, "UCX_MODULES": "^ib,rdmacm,cuda", "GPUWIRE_REPORT": "1", **variables}
        run = mpirun(2, "staging_tests", f"--gtest_filter={test}", env=env)
        self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
        return "\n".join(re.findall(r"rank 0\] (.*)", run.stderr))

    def test_each_staged_call_warns_once_and_is_listed(self):
        text = self.printed("Staged.EachKindOfCallTwice")
        warnings = re.findall(r"warning: (\w+) copies GPU data through the host: (.*)", text)
        self.assertCountEqual([name for name, _ in warnings], STAGED)
        for name, cure in warnings:
            self.assertIn(STAGED[name], cure)
        listed = re.findall(r"staged through the host: 2 calls, [1-9]\d* bytes, in (\w+)", text)
        self.assertCountEqual(listed, STAGED)
        self.assertNotIn(HINT, text)

    def test_a_context_without_gpu_pointers_is_pointed_out(self):
        self.assertRegex(self.printed(HOST_ONLY), HINT + ".*switches in docs/plugin.md")
        self.assertNotIn(HINT, self.printed(HOST_ONLY, TEST_PICKS_GPU="1"))
        self.assertNotIn(HINT, self.printed(HOST_ONLY, GPUWIRE_REPORT="0"))


if __name__ == "__main__":
    main()
