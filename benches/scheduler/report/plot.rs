//! Lateness as an SVG: a row for each system, on a logarithmic axis.

use std::path::Path;

use anyhow::{Context, Result};

use super::{Sample, number};

const WIDTH: f64 = 760.0;
const LEFT: f64 = 200.0;
const RIGHT: f64 = 640.0;
const TOP: f64 = 78.0;
const ROW: f64 = 46.0;
/// Keeps a lateness of zero or less on the axis.
const LEAST_MILLIS: f64 = 0.01;

pub(crate) struct Series {
    pub name: String,
    pub ours: bool,
    pub millis: Sample,
}

/// Whole powers of ten.
struct Axis {
    lowest: i32,
    highest: i32,
}

impl Axis {
    fn around(series: &[Series]) -> Self {
        let least = series.iter().map(|it| it.millis.quantile(0.01)).fold(1.0, f64::min).max(LEAST_MILLIS);
        let most = series.iter().map(|it| it.millis.p99()).fold(10.0, f64::max);
        Self { lowest: least.log10().floor() as i32, highest: most.log10().ceil() as i32 }
    }

    fn x(&self, millis: f64) -> f64 {
        let decades = millis.max(LEAST_MILLIS).log10() - f64::from(self.lowest);
        (LEFT + (RIGHT - LEFT) * decades / f64::from(self.highest - self.lowest)).round()
    }

    fn grid(&self, bottom: f64) -> String {
        let decade = |power| {
            let millis = 10_f64.powi(power);
            let x = self.x(millis);
            format!(
                r##"<path d="M{x} {TOP}V{bottom}" stroke="#d8dee4"/>
<text x="{x}" y="{bottom}" dy="18" text-anchor="middle" fill="#59636e">{millis} ms</text>
"##
            )
        };
        (self.lowest..=self.highest).map(decade).collect()
    }

    fn row(&self, series: &Series, y: f64) -> String {
        let [p1, p25, p50, p75, p99] =
            [0.01, 0.25, 0.5, 0.75, 0.99].map(|it| self.x(series.millis.quantile(it)));
        let (colour, weight) = if series.ours { ("#0969da", 700) } else { ("#818b98", 400) };
        let (name, median, tail) =
            (&series.name, number(series.millis.median()), number(series.millis.p99()));
        format!(
            r##"<g transform="translate(0 {y})" font-weight="{weight}">
<text x="20" y="5">{name}</text>
<path d="M{p1} 0H{p99}M{p1} -5V5M{p99} -5V5" stroke="{colour}" stroke-width="2"/>
<path d="M{p25} 0H{p75}" stroke="{colour}" stroke-width="18" opacity="0.55"/>
<path d="M{p50} -12V12" stroke="#1f2328" stroke-width="2"/>
<text x="695" y="5" text-anchor="end">{median}</text><text x="745" y="5" text-anchor="end">{tail}</text>
</g>
"##
        )
    }
}

pub(crate) fn write(path: &Path, title: &str, series: &[Series]) -> Result<()> {
    let axis = Axis::around(series);
    let bottom = TOP + ROW * series.len() as f64;
    let (height, grid) = (bottom + 34.0, axis.grid(bottom));
    let rows: String =
        series.iter().zip(0..).map(|(it, i)| axis.row(it, TOP + ROW * (f64::from(i) + 0.5))).collect();
    let svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">
<title>{title}</title>
<rect width="100%" height="100%" rx="6" fill="#fff"/>
<text x="20" y="30" font-size="17" font-weight="700">{title}</text>
<g fill="#59636e">
<text x="20" y="51">From the slot to the job's insert; less is better. Box: the middle half. Whiskers: p1 to p99.</text>
<text x="695" y="{TOP}" text-anchor="end">median</text><text x="745" y="{TOP}" text-anchor="end">p99</text>
</g>
{grid}{rows}</svg>
"##
    );
    let write =
        || std::fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| std::fs::write(path, svg));
    write().with_context(|| format!("cannot write {}", path.display()))
}
