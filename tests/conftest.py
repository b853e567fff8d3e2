import os

# pytest's workers share the cores, so each has one thread, and an idle thread must not spin.
os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="passive")


def pytest_configure(config):
    """The process that only hands out tests need not wait for torch."""
    if config.getoption("dist") == "no":
        config.pluginmanager.import_plugin("shared_fixtures")
