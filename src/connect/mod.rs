//! Connection strings, TLS and the private server.
mod cancel;
mod environment;
mod error;
pub(crate) mod http;
pub(crate) mod mail;
mod open;
mod parameters;
mod passfile;
mod pool;
#[cfg(feature = "private-server")]
mod private_server;
mod syntax;
mod target;
mod tls;
mod verifier;

pub use environment::Environment;
pub use error::{ConnectError, describe};
pub use open::Connection;
#[cfg(feature = "private-server")]
pub use private_server::{PrivateServer, PrivateServerBuilder, PrivateServerError};
pub use target::Target;
pub use tls::install_crypto;
