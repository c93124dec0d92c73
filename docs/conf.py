from importlib.metadata import version as installed_version
from pathlib import Path
from shutil import copy

project = "nbvcp"
author = "the nbvcp developers"
copyright = f"2027, {author}"
release = installed_version("nbvcp")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build"]
default_role = "literal"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_custom_sections = [("Returns", "notes_style")]
myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_timeout = 600
nb_output_stderr = "remove"
html_theme = "sphinx_book_theme"
html_title = "nbvcp"

# Sphinx reads only its own folder.
here = Path(__file__).parent
(here / "tutorials").mkdir(exist_ok=True)
for notebook in (here.parent / "tutorials").glob("*.ipynb"):
    copy(notebook, here / "tutorials")
