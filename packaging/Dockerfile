# UNTESTED: no container engine has built or run this file. docs/operating.md says how to use it.
#
#   docker build --file packaging/Dockerfile --tag millrun .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && strip target/release/millrun

FROM debian:bookworm-slim
RUN useradd --system --user-group --uid 999 --home-dir /var/lib/millrun millrun \
    && install -d -m 700 -o millrun -g millrun /var/lib/millrun
COPY --from=build /source/target/release/millrun /usr/local/bin/
USER 999:999
# These are beyond loopback, so the broker starts only once it has a user, or with --allow-anonymous.
ENV MILLRUN_DATA_DIR=/var/lib/millrun MILLRUN_KAFKA=0.0.0.0:9092 MILLRUN_AMQP=0.0.0.0:5672 MILLRUN_HTTP=0.0.0.0:15672
VOLUME /var/lib/millrun
EXPOSE 9092 5672 15672
ENTRYPOINT ["millrun"]
CMD ["serve"]
