# The image of the dispatcher and the workers. From the repository's root:
#
#     docker build -f deploy/Dockerfile -t dataservice .
#
# Workers need the trainer's minor version of Python, and the packages that its pipeline imports.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/dataservice
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md ./
COPY _native _native
COPY dataservice dataservice
ARG EXTRAS=images,parquet,remote,zstd
ARG PACKAGES=
RUN /opt/dataservice/bin/pip install --no-cache-dir ".[${EXTRAS}]" ${PACKAGES}

FROM ${BASE}
RUN useradd --uid 10001 --create-home dataservice
COPY --from=build /opt/dataservice /opt/dataservice
ENV PATH=/opt/dataservice/bin:${PATH}
USER 10001
WORKDIR /home/dataservice
# No shell in between, so that SIGTERM reaches the worker and it drains.
CMD ["python", "-m", "dataservice.worker", "--help"]
