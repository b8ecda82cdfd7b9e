import pytest

from tests.launch import faults


@pytest.fixture
def project(project):
    project.add_rewards(faults.SOURCE)
    return project
