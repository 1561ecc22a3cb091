# One recipe, with a target for each role. Only `worker` has torch.
FROM python:3.12-slim AS base
RUN useradd --uid 10001 --create-home ace && python -m venv /opt/ace-fleet
ENV PATH=/opt/ace-fleet/bin:$PATH ACE_LOG_FORMAT=json
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src
WORKDIR /home/ace
ENTRYPOINT ["ace-fleet"]

FROM base AS control
USER 10001
EXPOSE 8000
CMD ["control", "--host", "0.0.0.0"]

FROM base AS worker
# An engine compiles its kernels at its first start.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
# PyPI's torch is the CUDA build. For a smaller image, name PyTorch's index of CPU builds here.
ARG PIP_EXTRA_INDEX_URL
RUN pip install --no-cache-dir --constraint /src/constraints.txt '/src[engine]'
USER 10001
EXPOSE 9840
CMD ["worker", "--host", "0.0.0.0"]

FROM base AS gateway
USER 10001
EXPOSE 8000
CMD ["gateway", "--host", "0.0.0.0"]
