from tests.support.harness import *  # noqa: F403 (the fixtures)
