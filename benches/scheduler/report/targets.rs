use super::{Table, number};

/// A bound in the unit of the figure that it is for.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    AtLeast(f64),
    AtMost(f64),
    Unset,
}

/// Every figure that has a target, gathered for one table at the end.
pub(crate) struct Targets(Table);

impl Default for Targets {
    fn default() -> Self {
        Self(Table::new("Targets", &["Figure", "Measured", "Must", "Aim"]))
    }
}

impl Targets {
    /// A `measured` of NaN is a figure that could not be had, such as a ratio to a peer that did not run.
    pub(crate) fn judge(&mut self, figure: &str, measured: f64, must: Limit, aim: Limit) {
        let verdict = |limit| {
            let (sign, bound, met) = match limit {
                Limit::AtLeast(bound) => ('≥', bound, measured >= bound),
                Limit::AtMost(bound) => ('≤', bound, measured <= bound),
                Limit::Unset => return String::new(),
            };
            let outcome = match met {
                true => "met",
                false if measured.is_nan() => "not measured",
                false => "**NOT MET**",
            };
            format!("{sign} {bound}: {outcome}")
        };
        self.0.row(figure, [number(measured), verdict(must), verdict(aim)]);
    }

    pub(crate) fn print(&self) {
        self.0.print();
    }
}
