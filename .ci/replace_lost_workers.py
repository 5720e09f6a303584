"""A pytest plugin. A fault on the GPU ruins its process, so let xdist start a new worker."""

from collections.abc import Generator

import pytest

_failed = pytest.StashKey[bool]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    item.stash[_failed] = report.failed
    return report


def pytest_runtest_teardown(item: pytest.Item) -> None:
    if item.stash.get(_failed, False):  # By now the failure itself has been reported.
        from jaxconv._tuning.isolation import exit_if_device_is_lost

        exit_if_device_is_lost()
