//! Lines against message size, as SVG. `benches/targets` draws with this file too.

use plotters::element::DashedPathElement;
use plotters::prelude::*;
use std::error::Error;

/// Told apart by the colour-blind too.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(0, 158, 115), RGBColor(204, 121, 167)];
/// The steps of the size axis in a doubling.
const DOUBLING: i32 = 100;
const MOST_SIZE_LABELS: i32 = 10;

/// Both axes are logarithmic.
pub struct Chart {
    pub title: String,
    /// What the figures come from.
    pub subtitle: String,
    pub unit: String,
    pub lines: Vec<Line>,
}

pub struct Line {
    pub label: String,
    /// Lines with the same number have the same colour.
    pub colour: usize,
    pub is_dashed: bool,
    pub points: Vec<Point>,
}

#[derive(Clone, Copy)]
pub struct Point {
    pub bytes: u64,
    pub value: f64,
    /// The ends of a bar through it.
    pub range: Option<[f64; 2]>,
}

impl Line {
    /// Those that a logarithmic axis can show, by size.
    fn shown(&self) -> Vec<Point> {
        let mut points = self.points.clone();
        points.retain(|point| point.ends().iter().all(|end| *end > 0.0 && end.is_finite()));
        points.sort_by_key(|point| point.bytes);
        points
    }
}

impl Point {
    /// An empty message goes one doubling before a byte.
    fn place(&self) -> i32 {
        ((self.bytes as f64).max(0.5).log2() * f64::from(DOUBLING)).round() as i32
    }

    fn ends(&self) -> [f64; 2] {
        self.range.unwrap_or([self.value; 2])
    }
}

fn size_label(place: i32) -> String {
    let Ok(power) = usize::try_from(place / DOUBLING) else { return "0".into() };
    let unit = (power / 10).min(3);
    format!("{} {}", 1u64 << (power - 10 * unit), ["B", "KiB", "MiB", "GiB"][unit])
}

impl Chart {
    pub fn to_svg(&self) -> Result<String, Box<dyn Error>> {
        let mut svg = String::new();
        let page = SVGBackend::with_string(&mut svg, (760, 460)).into_drawing_area();
        page.fill(&WHITE)?;
        let titled = page.titled(&self.title, ("sans-serif", 20))?;
        self.draw_lines(&titled.titled(&self.subtitle, ("sans-serif", 15))?)?;
        page.present()?;
        drop((titled, page));
        Ok(svg)
    }

    fn draw_lines(
        &self,
        area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
    ) -> Result<(), Box<dyn Error>> {
        let points: Vec<_> = self.lines.iter().flat_map(Line::shown).collect();
        let places = || points.iter().map(Point::place);
        let Some((first, last)) = places().min().zip(places().max()) else { return Ok(()) };
        let [first, last] = [first, last + DOUBLING - 1].map(|place| place.div_euclid(DOUBLING));
        let labelled = (first..=last).step_by(((last - first) / MOST_SIZE_LABELS + 1) as usize);
        let sizes = (first * DOUBLING - DOUBLING / 4..last * DOUBLING + DOUBLING / 4)
            .with_key_points(labelled.map(|power| power * DOUBLING).collect());
        let ends = || points.iter().flat_map(Point::ends);
        // The room above is for the legend.
        let values = ends().fold(f64::MAX, f64::min) / 2.0..ends().fold(0.0, f64::max) * 5.0;

        let mut chart = ChartBuilder::on(area)
            .margin(14)
            .margin_right(30)
            .x_label_area_size(28)
            .y_label_area_size(64)
            .build_cartesian_2d(sizes, values.log_scale())?;
        chart
            .configure_mesh()
            .x_label_formatter(&|&place| size_label(place))
            .y_label_formatter(&|&value| (value as f32).to_string())
            .y_desc(&self.unit)
            .label_style(("sans-serif", 14))
            .x_max_light_lines(0)
            .light_line_style(BLACK.mix(0.05))
            .bold_line_style(BLACK.mix(0.15))
            .draw()?;
        for line in self.lines.iter().filter(|line| !line.shown().is_empty()) {
            let points = line.shown();
            let colour = COLOURS[line.colour % COLOURS.len()];
            let style = colour.stroke_width(2);
            let dash = if line.is_dashed { 6 } else { 2000 };
            let path = points.iter().map(|point| (point.place(), point.value));
            chart
                .draw_series(DashedLineSeries::new(path.clone(), dash, 4, style))?
                .label(&line.label)
                .legend(move |(x, y)| {
                    DashedPathElement::new([(x, y), (x + 24, y)], dash, 4, style)
                });
            chart.draw_series(path.map(|at| Circle::new(at, 3, colour.filled())))?;
            chart.draw_series(points.iter().filter_map(|point| {
                let ends = point.range?.map(|end| (point.place(), end));
                Some(PathElement::new(ends, colour.stroke_width(3)))
            }))?;
        }
        Ok(chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.8))
            .draw()?)
    }
}
