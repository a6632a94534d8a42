import os
import subprocess
import sys

_OVERLAPPING_LIMITS_SCRIPT = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
from converter.system.cores import limit_to_one_thread

def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

first, second, executor = limit_to_one_thread(), limit_to_one_thread(), ThreadPoolExecutor(1)
first.__enter__()
executor.submit(second.__enter__).result()
first.__exit__(None, None, None)
print(get_blas_thread_counts())
executor.submit(second.__exit__, None, None, None).result()
print(get_blas_thread_counts())
"""


def test_limit_to_one_thread_restores_blas_when_another_thread_exits_last():
    threads = min(2, len(os.sched_getaffinity(0)))
    environment = os.environ | {"OPENBLAS_NUM_THREADS": str(threads)}
    output = subprocess.check_output(
        [sys.executable, "-c", _OVERLAPPING_LIMITS_SCRIPT], env=environment
    )
    assert output.decode().split() == ["{1}", f"{{{threads}}}"]
