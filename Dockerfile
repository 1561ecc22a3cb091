# One recipe for every role. Only a worker needs the engine: build it with --target worker.
FROM python:3.12-slim AS base
RUN useradd --create-home ace && install -d -o ace /home/ace/.cache
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
ENTRYPOINT ["ace-fleet"]
USER ace

FROM base AS worker
USER root
# An engine compiles its CPU kernels at its first start.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[engine]'
USER ace
