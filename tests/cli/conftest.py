from tests.support.harness import candidates, coco, command, folder, truth, write_config

__all__ = ["candidates", "coco", "command", "folder", "truth", "write_config"]
