//! Plots of a result against message size, as SVG files.

use gin_host::{Error, ErrorKind, Result};
use plotters::coord::Shift;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Blue, orange, green and pink, in shades that colour-blind readers can tell apart.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
/// The size axis has integer coordinates, with this many from a size to twice that size.
const DOUBLING: i32 = 100;
const MAX_SIZE_LABELS: i32 = 10;

type DrawResult<T> = Result<T, Box<dyn std::error::Error>>;

/// A plot of lines against size. Both axes are logarithmic.
pub struct Chart {
    pub title: String,
    /// Says where the figures come from.
    pub subtitle: String,
    pub axis: Axis,
    /// The label of the vertical axis.
    pub unit: String,
    pub lines: Vec<Line>,
}

/// What the sizes on a chart's horizontal axis are.
#[derive(Clone, Copy)]
pub enum Axis {
    Bytes,
    /// Numbers of what the text names.
    Count(&'static str),
}

/// One series of a chart.
pub struct Line {
    pub label: String,
    /// Lines with the same number have the same colour.
    pub colour: usize,
    pub is_dashed: bool,
    pub points: Vec<Point>,
}

/// The result for one size.
#[derive(Clone, Copy)]
pub struct Point {
    pub size: u64,
    pub value: f64,
    /// The lower and upper end of its error bar.
    pub range: Option<[f64; 2]>,
}

impl Line {
    /// The points that a logarithmic axis can show, sorted by size.
    fn visible_points(&self) -> Vec<Point> {
        let mut points = self.points.clone();
        points.retain(|point| point.ends().iter().all(|end| *end > 0.0 && end.is_finite()));
        points.sort_by_key(|point| point.size);
        points
    }
}

impl Point {
    /// The coordinate on the size axis. An empty message is drawn one doubling before one byte.
    fn x(&self) -> i32 {
        ((self.size as f64).max(0.5).log2() * f64::from(DOUBLING)).round() as i32
    }

    fn ends(&self) -> [f64; 2] {
        self.range.unwrap_or([self.value; 2])
    }
}

fn size_label(x: i32, axis: Axis) -> String {
    let Ok(power) = usize::try_from(x / DOUBLING) else { return "0".into() };
    if let Axis::Count(_) = axis {
        return 2f64.powi(power as i32).to_string();
    }
    let unit = (power / 10).min(3);
    format!("{} {}", 1u64 << (power - 10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}

impl Chart {
    /// Writes the chart to `file`, as SVG.
    pub fn save(&self, file: &Path) -> Result<()> {
        self.replace(file).map_err(|why| {
            Error::new(ErrorKind::Setup, format_args!("writing {}: {why}", file.display()))
        })
    }

    /// Writes a new file and renames it. A signal may end the process at any moment, and must leave
    /// either the old plot or the new one whole.
    fn replace(&self, file: &Path) -> DrawResult<()> {
        let svg = self.to_svg()?;
        let mut draft = tempfile::Builder::new()
            .prefix(".gin")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(file.with_file_name("."))?;
        draft.write_all(svg.as_bytes())?;
        draft.persist(file)?;
        Ok(())
    }

    fn to_svg(&self) -> DrawResult<String> {
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (760, 460)).into_drawing_area();
            page.fill(&WHITE)?;
            let below_title = page.titled(&self.title, ("sans-serif", 20))?;
            self.draw_lines(&below_title.titled(&self.subtitle, ("sans-serif", 15))?)?;
            page.present()?;
        }
        Ok(svg)
    }

    fn draw_lines(&self, area: &DrawingArea<SVGBackend, Shift>) -> DrawResult<()> {
        let all_points: Vec<_> = self.lines.iter().flat_map(Line::visible_points).collect();
        let xs = || all_points.iter().map(Point::x);
        let Some((least_x, most_x)) = xs().min().zip(xs().max()) else { return Ok(()) };
        let first_power = least_x.div_euclid(DOUBLING);
        let last_power = (most_x + DOUBLING - 1).div_euclid(DOUBLING);
        let label_step = ((last_power - first_power) / MAX_SIZE_LABELS + 1) as usize;
        let labelled = (first_power..=last_power).step_by(label_step).map(|power| power * DOUBLING);
        let margin = DOUBLING / 4;
        let size_axis = (first_power * DOUBLING - margin..last_power * DOUBLING + margin)
            .with_key_points(labelled.collect());
        let ends = || all_points.iter().flat_map(Point::ends);
        // The extra room at the top is for the legend.
        let value_axis = ends().fold(f64::MAX, f64::min) / 2.0..ends().fold(0.0, f64::max) * 5.0;

        let counted = match self.axis {
            Axis::Bytes => "",
            Axis::Count(counted) => counted,
        };
        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .margin_right(30)
            .x_label_area_size(if counted.is_empty() { 28 } else { 44 })
            .y_label_area_size(64)
            .build_cartesian_2d(size_axis, value_axis.log_scale())?;
        chart
            .configure_mesh()
            .x_label_formatter(&|&x| size_label(x, self.axis))
            .x_desc(counted)
            .y_label_formatter(&|&value| (value as f32).to_string())
            .y_desc(&self.unit)
            .label_style(("sans-serif", 14))
            .x_max_light_lines(0)
            .light_line_style(BLACK.mix(0.05))
            .bold_line_style(BLACK.mix(0.15))
            .draw()?;
        for line in &self.lines {
            let points = line.visible_points();
            if points.is_empty() {
                continue;
            }
            let colour = COLOURS[line.colour % COLOURS.len()];
            let style = colour.stroke_width(2);
            // A solid line is one whose dash is longer than the page.
            let dash = if line.is_dashed { 6 } else { 2000 };
            let path = points.iter().map(|point| (point.x(), point.value));
            chart
                .draw_series(DashedLineSeries::new(path.clone(), dash, 4, style))?
                .label(&line.label)
                .legend(move |(x, y)| {
                    DashedPathElement::new([(x, y), (x + 24, y)], dash, 4, style)
                });
            chart.draw_series(path.map(|centre| Circle::new(centre, 3, colour.filled())))?;
            let error_bars = points.iter().filter_map(|point| {
                let ends = point.range?.map(|end| (point.x(), end));
                Some(PathElement::new(ends, colour.stroke_width(3)))
            });
            chart.draw_series(error_bars)?;
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        Ok(())
    }
}
