FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -r /var/lib/apt/lists/*
COPY --from=build /source/target/release/neap /usr/local/bin/neap
USER 65532
ENTRYPOINT ["neap"]
CMD ["server"]
