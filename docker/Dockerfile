# Any base with Debian 12's packages will do.
ARG BASE=debian:12.11-slim

FROM ${BASE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM python AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv ca-certificates
# Empty for a smaller image, which reads Keras files, ONNX and xmodels but no SavedModel or GraphDef.
ARG EXTRAS=tensorflow
COPY . /source
RUN python3 -m venv /opt/vaikit \
    && /opt/vaikit/bin/pip install --no-cache-dir --constraint /source/requirements.lock "/source${EXTRAS:+[$EXTRAS]}" \
    && /opt/vaikit/bin/pip uninstall --yes pip libclang tensorboard-data-server \
    && rm -rf /opt/vaikit/lib/python3*/site-packages/tensorflow/include

FROM python
COPY --from=build /opt/vaikit /opt/vaikit
# Any user id must work, so that the caller can pass their own. Keras wants a home that it can write to.
ENV PATH=/opt/vaikit/bin:$PATH HOME=/tmp LANG=C.UTF-8
RUN install --directory --mode 1777 /work
USER 1000:1000
WORKDIR /work
ENTRYPOINT ["vaikit"]
CMD ["--help"]
