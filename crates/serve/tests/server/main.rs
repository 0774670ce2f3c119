//! The model server as its clients see it, over real TLS connections.

mod fixture;
mod grpc;
mod rest;
