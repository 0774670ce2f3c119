//! Small SVG charts: a plan's memory, a run's loss, and latency against paging.
//!
//! A [`Chart`] owns the layout and the look. Callers give positions in their own units, and choose
//! the ticks. All text is escaped, since names come from model files.

#![warn(missing_docs)]

use std::ops::Range;

use svg::node::element::{Circle, Line, Polyline, Rectangle, Text, Title};
use svg::{Document, Node};

/// The colour of the first series.
pub const BLUE: &str = "#4c78a8";
/// The colour of a second curve.
pub const GREEN: &str = "#2a9d5c";
/// The colour of a second kind of area.
pub const ORANGE: &str = "#f2a541";
/// The colour of what needs attention.
pub const RED: &str = "#e45756";

const LEFT_MARGIN: f64 = 80.0;
const TOP_MARGIN: f64 = 70.0;
const RIGHT_MARGIN: f64 = 40.0;
const BOTTOM_MARGIN: f64 = 50.0;
const SLANTED_BOTTOM_MARGIN: f64 = 170.0;
const LEGEND_BASELINE: f64 = 48.0;
/// A generous estimate of a character's width, since the viewer chooses the font.
const CHARACTER_WIDTH: f64 = 7.0;

/// The range of values along one side of a chart.
#[derive(Clone, Copy)]
pub struct Axis {
    /// Both ends are exponents of ten if the axis is logarithmic.
    low: f64,
    high: f64,
    is_logarithmic: bool,
}

/// A chart that is being drawn. Later marks cover earlier ones.
pub struct Chart {
    document: Document,
    width: f64,
    height: f64,
    bottom_margin: f64,
    x_axis: Axis,
    y_axis: Axis,
}

impl Axis {
    /// A linear axis from 0 to `high`, or to 1 if `high` is not positive.
    pub fn linear(high: f64) -> Self {
        Self { low: 0.0, high: if high > 0.0 { high } else { 1.0 }, is_logarithmic: false }
    }

    /// A logarithmic axis from 10 to the power `low` up to 10 to the power `high`.
    pub fn decades(low: i32, high: i32) -> Self {
        Self { low: low.into(), high: high.into(), is_logarithmic: true }
    }

    /// How far along the axis `value` lies, from 0 to 1.
    fn fraction(self, value: f64) -> f64 {
        let value = if self.is_logarithmic { value.log10() } else { value };
        (value - self.low) / (self.high - self.low)
    }
}

impl Chart {
    /// Starts a chart whose plotting area has this size in pixels, without the margins.
    pub fn new(width: f64, height: f64, x_axis: Axis, y_axis: Axis) -> Self {
        let page = Rectangle::new().set("width", "100%").set("height", "100%").set("fill", "white");
        let document =
            Document::new().set("font-family", "sans-serif").set("font-size", 12).add(page);
        Self { document, width, height, bottom_margin: BOTTOM_MARGIN, x_axis, y_axis }
    }

    /// Writes a heading at the top.
    pub fn title(&mut self, title: &str) {
        self.document.append(text(title, LEFT_MARGIN, 24.0, "start").set("font-size", 15));
    }

    /// Lists each series' name with its colour, above the plotting area.
    pub fn legend(&mut self, series: &[(&str, &str)]) {
        let mut left = LEFT_MARGIN;
        for (name, colour) in series {
            self.document.append(rectangle([left, LEGEND_BASELINE - 10.0, 12.0, 12.0], colour));
            self.document.append(text(name, left + 18.0, LEGEND_BASELINE, "start"));
            left += 36.0 + CHARACTER_WIDTH * name.chars().count() as f64;
        }
    }

    /// Writes a remark to the right of the legend.
    pub fn caption(&mut self, caption: &str) {
        self.document.append(text(caption, self.right(), LEGEND_BASELINE, "end"));
    }

    /// Names the x axis.
    pub fn x_label(&mut self, label: &str) {
        let middle = LEFT_MARGIN + self.width / 2.0;
        self.document.append(text(label, middle, self.bottom() + 40.0, "middle"));
    }

    /// Labels a value on the x axis.
    pub fn x_tick(&mut self, x: f64, label: &str) {
        self.document.append(text(label, self.x(x), self.bottom() + 18.0, "middle"));
    }

    /// Labels a value on the x axis with a long name, and makes room for it below the chart.
    pub fn slanted_x_tick(&mut self, x: f64, label: &str) {
        self.bottom_margin = SLANTED_BOTTOM_MARGIN;
        let turn = format!("translate({} {}) rotate(-60)", self.x(x) + 4.0, self.bottom() + 10.0);
        let label = text(label, 0.0, 0.0, "end").set("transform", turn).set("font-size", 10);
        self.document.append(label);
    }

    /// Labels a value on the y axis, and draws its grid line.
    pub fn y_tick(&mut self, y: f64, label: &str) {
        let y = self.y(y);
        self.document.append(rectangle([LEFT_MARGIN, y - 0.5, self.width, 1.0], "#e0e0e0"));
        self.document.append(text(label, LEFT_MARGIN - 8.0, y + 4.0, "end"));
    }

    /// Draws a dashed vertical line with a label.
    pub fn x_limit(&mut self, x: f64, label: &str) {
        let x = self.x(x);
        let limit = line([x, TOP_MARGIN, x, self.bottom()], "black");
        self.document.append(limit.set("stroke-dasharray", 4));
        self.document.append(text(label, x, TOP_MARGIN - 4.0, "middle"));
    }

    /// Draws a dashed horizontal line with a label.
    pub fn y_limit(&mut self, y: f64, label: &str) {
        let y = self.y(y);
        let limit = line([LEFT_MARGIN, y, self.right(), y], "black");
        self.document.append(limit.set("stroke-dasharray", 4));
        self.document.append(text(label, LEFT_MARGIN + 4.0, y - 4.0, "start"));
    }

    /// Marks an event with a faint vertical line, which gets the CSS class `class`.
    pub fn event(&mut self, x: f64, colour: &str, class: &str) {
        let event = line([self.x(x), TOP_MARGIN, self.x(x), self.bottom()], colour);
        self.document.append(event.set("class", class).set("opacity", 0.5));
    }

    /// Joins points with straight lines.
    pub fn curve(&mut self, points: impl Iterator<Item = (f64, f64)>, colour: &str) {
        let points = Vec::from_iter(points.map(|(x, y)| format!("{},{}", self.x(x), self.y(y))));
        let curve = Polyline::new().set("points", points.join(" "));
        self.document.append(curve.set("fill", "none").set("stroke", colour));
    }

    /// Marks one point.
    pub fn dot(&mut self, (x, y): (f64, f64), colour: &str, tooltip: &str) {
        let dot = Circle::new().set("cx", self.x(x)).set("cy", self.y(y)).set("r", 3.5);
        self.document.append(dot.set("fill", colour).add(Title::new(printable(tooltip))));
    }

    /// Fills the rectangle between two ranges of values.
    pub fn area(&mut self, x: Range<f64>, y: Range<f64>, colour: &str, tooltip: &str) {
        let (left, top) = (self.x(x.start), self.y(y.end));
        let area = rectangle([left, top, self.x(x.end) - left, self.y(y.start) - top], colour);
        let area = area.set("stroke", "white").set("stroke-width", 0.3);
        self.document.append(area.add(Title::new(printable(tooltip))));
    }

    /// Returns the SVG file's text.
    pub fn finish(self) -> String {
        let view = (0, 0, self.right() + RIGHT_MARGIN, self.bottom() + self.bottom_margin);
        self.document.set("viewBox", view).to_string() + "\n"
    }

    fn x(&self, value: f64) -> f64 {
        round(LEFT_MARGIN + self.width * self.x_axis.fraction(value))
    }

    fn y(&self, value: f64) -> f64 {
        round(self.bottom() - self.height * self.y_axis.fraction(value))
    }

    fn right(&self) -> f64 {
        LEFT_MARGIN + self.width
    }

    fn bottom(&self) -> f64 {
        TOP_MARGIN + self.height
    }
}

/// Two decimals keep the file small.
fn round(pixels: f64) -> f64 {
    (100.0 * pixels).round() / 100.0
}

fn text(content: &str, x: f64, y: f64, anchor: &str) -> Text {
    Text::new(printable(content)).set("x", round(x)).set("y", round(y)).set("text-anchor", anchor)
}

fn line([x1, y1, x2, y2]: [f64; 4], colour: &str) -> Line {
    Line::new().set("x1", x1).set("y1", y1).set("x2", x2).set("y2", y2).set("stroke", colour)
}

fn rectangle(sides: [f64; 4], colour: &str) -> Rectangle {
    let [x, y, width, height] = sides.map(round);
    let rectangle = Rectangle::new().set("x", x).set("y", y);
    rectangle.set("width", width).set("height", height).set("fill", colour)
}

/// Replaces the characters that XML cannot hold in any form. The `svg` crate escapes markup.
fn printable(text: &str) -> String {
    let shown = |c: char| match c {
        '\u{fffe}' | '\u{ffff}' => "\u{fffd}".into(),
        _ if c.is_control() && c != '\n' => c.escape_default().collect(),
        _ => String::from(c),
    };
    text.chars().map(shown).collect()
}

#[cfg(test)]
mod tests {
    use super::{Axis, BLUE, Chart};

    #[test]
    fn values_map_to_the_plotting_area_with_y_upwards() {
        let mut chart = Chart::new(100.0, 200.0, Axis::linear(10.0), Axis::decades(-1, 1));
        chart.curve([(0.0, 0.1), (5.0, 1.0), (10.0, 10.0)].into_iter(), BLUE);
        assert!(chart.finish().contains(r#"points="80,270 130,170 180,70""#));
    }

    #[test]
    fn names_stay_text_and_empty_axes_stay_finite() {
        let mut chart = Chart::new(100.0, 100.0, Axis::linear(0.0), Axis::linear(0.0));
        chart.title("<script>\u{7}");
        chart.area(0.0..0.0, 0.0..0.0, BLUE, "<script>\u{ffff}");
        let svg = chart.finish();
        assert!(svg.contains(r"&lt;script&gt;\u{7}") && svg.contains("&lt;script&gt;\u{fffd}"));
        assert!(!svg.contains("<script") && !svg.contains("NaN"));
    }
}
