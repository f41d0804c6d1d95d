"""What PyInstaller's analysis of import statements does not find."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules

datas = collect_data_files("mixnms", excludes=["data/demo"])
# These packages import their modules by name, on first use.
hiddenimports = [
    module
    for package in ("api", "backends", "conversion", "formulas", "integrations")
    for module in collect_submodules(f"mixnms.{package}", on_error="ignore")
] + ["mixnms.plotting"]
# The kernel cache hashes the source files, and Triton compiles from them.
module_collection_mode = "pyz+py"
