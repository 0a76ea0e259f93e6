//! Following changes: the listener says when to look, and the reconciler keeps a mirror of the table.

mod listener;
mod reconciler;

pub(crate) use listener::{Hint, listen};
pub(crate) use reconciler::{Mirror, Reconciler, Wakeups};
