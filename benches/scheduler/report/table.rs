/// A Markdown table that also lines up in a terminal.
pub(crate) struct Table {
    title: String,
    rows: Vec<Vec<String>>,
    notes: Vec<String>,
}

impl Table {
    pub(crate) fn new(title: impl Into<String>, header: &[&str]) -> Self {
        let header = header.iter().map(ToString::to_string).collect();
        Self { title: title.into(), rows: vec![header], notes: Vec::new() }
    }

    /// Cells that are left out stay empty.
    pub(crate) fn row(&mut self, label: impl ToString, cells: impl IntoIterator<Item = String>) {
        let mut row = Vec::from_iter([label.to_string()].into_iter().chain(cells));
        row.resize(self.rows[0].len(), String::new());
        self.rows.push(row);
    }

    pub(crate) fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub(crate) fn print(&self) {
        let width =
            |column: usize| self.rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max);
        let widths = Vec::from_iter((0..self.rows[0].len()).map(width));
        let print_line = |cells: &[String]| {
            let padded = cells.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}"));
            println!("| {} |", Vec::from_iter(padded).join(" | "));
        };
        println!("\n## {}\n", self.title);
        print_line(&self.rows[0]);
        print_line(&Vec::from_iter(widths.iter().map(|&width| "-".repeat(width))));
        self.rows[1..].iter().for_each(|row| print_line(row));
        self.notes.iter().for_each(|note| println!("\n{note}"));
    }
}

/// With about three significant digits, or all the whole ones.
pub(crate) fn number(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => "n/a".into(),
        size if size < 10.0 => format!("{value:.2}"),
        size if size < 100.0 => format!("{value:.1}"),
        _ => count(value.round() as i64),
    }
}

pub(crate) fn count(value: i64) -> String {
    match value / 1000 {
        0 => value.to_string(),
        thousands => format!("{},{:03}", count(thousands), (value % 1000).abs()),
    }
}

pub(crate) fn percent(share: f64) -> String {
    format!("{}%", number(share * 100.0))
}
