from conformance.system.cores import useful_workers


def pytest_xdist_auto_num_workers():
    """More than the cores, since many tests wait."""
    return useful_workers()
