# From the repository's root: docker build -f deploy/image/Dockerfile -t kvxfer .
FROM debian:12-slim AS base
COPY deploy/image/prepare /usr/local/sbin/prepare-image
RUN prepare-image
ENV PATH=/opt/kvxfer/bin:$PATH

FROM base AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make python3-dev python3-venv
# Its CUDA libraries come with it, so the host needs only a driver.
ARG TORCH=torch==2.13.0
RUN python3 -m venv /opt/kvxfer && pip install --no-cache-dir "$TORCH"
COPY CMakeLists.txt README.md pyproject.toml /source/
COPY kvxfer /source/kvxfer
RUN pip install --no-cache-dir "/source[model]" && kvxfer install-pyverbs

FROM base
COPY --from=build /opt/kvxfer /opt/kvxfer
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
ENTRYPOINT ["kvxfer"]
CMD ["doctor"]
