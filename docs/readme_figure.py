"""Run the README's example, and save the figure that it draws: python docs/readme_figure.py"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent

readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
example = re.findall(r"^```python\n(.*?)^```", readme, re.MULTILINE | re.DOTALL)[0]
exec(example, {})
plt.savefig(DOCS / "readme-figure.png", dpi=100)
