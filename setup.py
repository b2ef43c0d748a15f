from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="recsys-spark",
    version="0.2.0",
    description="A PySpark batch job that turns an app's raw logs into ranked ads for every user",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["recsys_spark*"]),
    package_data={"recsys_spark.report": ["templates/*"]},
    python_requires=">=3.15",
    install_requires=[
        "pyspark>=4.1,<5",
        "lightgbm>=4.7,<5",
        "numpy>=2.5",
        "pandas>=3.1",
        "pyarrow>=27",
        "scipy>=1.18",
        "scikit-learn>=1.10",
        "mlflow-skinny>=3.19,<4",
        "sqlalchemy>=2.1",  # this and alembic are MLflow's SQLite store
        "alembic>=1.20",
        "cyclopts>=5.12,<6",
        "deltalake>=1.8",
        "filelock>=4.7",
        "jinja2>=3.1",
        "pooch>=1.9",
        "psutil>=7.2",
        "pydantic>=2.14,<3",
        "python-calamine>=0.12",
        "python-dateutil>=4",
        "pyyaml>=6",
        "rich>=15",
        "xlsxwriter>=3.3",
    ],
    extras_require={
        "neural": ["torch>=2.16"],
        "transformer": ["sentence-transformers>=6.3"],
        # The versions of these two packages must equal those of their jars in spark/jars.py.
        "spark-nlp": ["spark-nlp==7.0.0", "sentence-transformers>=6.3", "onnx>=1.24"],
        "synapseml": ["synapseml==1.1.3"],
        "bench": ["duckdb", "synapseml==1.1.3"],
        "dev": [
            "chispa",
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
            "types-python-dateutil",
        ],
    },
    entry_points={"console_scripts": ["recsys-spark = recsys_spark.cli.main:main"]},
)
