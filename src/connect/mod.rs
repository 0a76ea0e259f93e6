//! Connection strings, TLS and the private server.
