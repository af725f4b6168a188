//! The table of `--report`.

use std::cmp::Reverse;
use std::io;
use std::path::Path;

use gemmux_interpose::report::{Counts, Row, TAKEN};
use tempfile::NamedTempFile;

use crate::escape::escaped;

const NOTHING_REACHED: &str = "\
gemmux run: no BLAS or cuBLAS product was reached. The command made none, or made them out of \
reach: in kernels of its own, as JAX does, or in a statically linked BLAS.\n";

/// The file in which the command's processes count their calls. Only its owner can read it.
pub struct Report {
    file: NamedTempFile,
    counts: Counts,
}

impl Report {
    pub fn new() -> io::Result<Self> {
        let file = NamedTempFile::with_prefix("gemmux-report-")?;
        Ok(Self { counts: Counts::map(file.as_file())?, file })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Removes the file, adds its counts to those of an outer `gemmux run`, and returns the text.
    pub fn finish(self) -> String {
        let rows = self.counts.rows();
        if let Some(outer) = Counts::inherited() {
            for Row { label, calls, multiply_adds } in &rows {
                outer.add_calls(label.each_ref().map(String::as_str), *calls, *multiply_adds);
            }
        }
        if rows.is_empty() { NOTHING_REACHED.into() } else { table(rows) }
    }
}

fn table(mut rows: Vec<Row>) -> String {
    let is_taken = |row: &Row| row.label[2] == TAKEN;
    rows.sort_by_key(|row| (!is_taken(row), Reverse(row.multiply_adds), row.label.clone()));
    let totals = |rows: &[Row]| {
        rows.iter().fold((0, 0.0), |(calls, work), row| {
            (calls + u128::from(row.calls), work + row.multiply_adds as f64)
        })
    };
    let (all_calls, all_work) = totals(&rows);
    let (calls, work) = totals(&rows[..rows.partition_point(is_taken)]);
    let share = |work: f64| format!("{:.1}%", 100.0 * work / all_work.max(1.0));

    let cells = |row: &Row| {
        let [routine, dtype, outcome] = row.label.each_ref().map(escaped);
        let outcome = if is_taken(row) { outcome } else { format!("passed on: {outcome}") };
        // A call whose arguments were not read has no type, and its work is unknown.
        let [dtype, work] = match dtype.is_empty() {
            true => ["-".into(), "-".into()],
            false => [dtype, share(row.multiply_adds as f64)],
        };
        [routine, dtype, row.calls.to_string(), work, outcome]
    };
    let heading = ["routine", "type", "calls", "work", "outcome"].map(String::from);
    let lines = Vec::from_iter([heading].into_iter().chain(rows.iter().map(cells)));
    let [names, counts] =
        [0, 2].map(|column| lines.iter().map(|line| line[column].len()).max().unwrap_or(0));
    let lines = lines.iter().map(|[routine, dtype, calls, work, outcome]| {
        format!("  {routine:names$}  {dtype:4}  {calls:>counts$}  {work:>6}  {outcome}\n")
    });
    let (share, lines) = (share(work), String::from_iter(lines));
    format!("gemmux run: took {calls} of {all_calls} calls, with {share} of the work\n{lines}")
}
