# From the source:       docker build --file deploy/Dockerfile --tag pgchime .
# From a built binary:   docker build --file deploy/Dockerfile --tag pgchime --target prebuilt FOLDER_WITH_PGCHIME
ARG BASE_IMAGE=debian:bookworm-slim
ARG RUST_IMAGE=rust:1.95-bookworm

FROM ${BASE_IMAGE} AS runtime
RUN if [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then \
        apt-get update && apt-get install --yes --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --uid 10001 --user-group --create-home --shell /usr/sbin/nologin pgchime
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT ["pgchime"]
CMD ["run"]

# Before the build stage, so that a builder which takes stages in order needs no Rust image for it.
FROM runtime AS prebuilt
COPY pgchime /usr/local/bin/pgchime

FROM ${RUST_IMAGE} AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /built

FROM runtime
COPY --from=build /built/bin/pgchime /usr/local/bin/pgchime
