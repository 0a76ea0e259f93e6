//! Figures in, Markdown and SVG out.

pub(crate) mod plot;
mod sample;
mod table;
mod targets;

pub(crate) use sample::Sample;
pub(crate) use table::{Table, count, number, percent};
pub(crate) use targets::{Limit, Targets};
