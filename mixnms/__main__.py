"""The `mixnms` command."""

import sys

# The extra that installs each package which a command may import.
EXTRAS = {
    **dict.fromkeys(["hotcoco", "jinja2", "joblib", "matplotlib", "msgspec"], "eval"),
    **dict.fromkeys(["pycocotools", "rich", "ruamel", "shapely", "tifffile", "typer"], "eval"),
    "distributed": "dask",
    **dict.fromkeys(["onnx", "onnxruntime"], "onnx"),
    "pillow_heif": "heif",
    "sahi": "sahi",
    "supervision": "supervision",
    "ultralytics": "ultralytics",
}


def main() -> None:
    try:
        from mixnms.cli import run_app

        run_app()
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in EXTRAS:
            raise
        sys.exit(f"mixnms: this needs {package}: pip install 'mixnms[{EXTRAS[package]}]'")


if __name__ == "__main__":
    main()
