//! Labelled boxes on a photo.

use std::convert::Infallible;
use std::io::Cursor;
use std::path::Path;

use cloister_vault::Access;
use cloister_vault::file::Output;
use embedded_graphics::mono_font::{MonoTextStyleBuilder, iso_8859_1};
use embedded_graphics::pixelcolor::Rgb888;
use embedded_graphics::prelude::*;
use embedded_graphics::primitives::{PrimitiveStyle, Rectangle};
use embedded_graphics::text::{Baseline, Text};
use image::{ImageFormat, Rgb, RgbImage};

use crate::Error;
use crate::photo::Photo;

/// Light enough for black text.
const COLOURS: [Rgb888; 6] = [
    Rgb888::YELLOW,
    Rgb888::CYAN,
    Rgb888::GREEN,
    Rgb888::new(255, 128, 255),
    Rgb888::new(255, 160, 64),
    Rgb888::WHITE,
];
/// Lines and letters get one pixel thicker for each this many pixels of the photo's longer edge.
const PIXELS_PER_ZOOM: u32 = 700;

/// A bounding box to draw.
pub struct BoundingBox {
    /// Left, top, right and bottom, in pixels.
    pub edges: [f64; 4],
    /// The index of the class, which chooses the colour.
    pub class: usize,
    /// The text in the box's top left corner.
    pub caption: String,
}

struct Canvas {
    image: RgbImage,
    zoom: u32,
}

/// The image format that the extension of `path` asks for, which must be PNG or JPEG.
pub fn format(path: &Path) -> Result<ImageFormat, Error> {
    let known = ImageFormat::from_path(path)
        .ok()
        .filter(|format| matches!(format, ImageFormat::Png | ImageFormat::Jpeg));
    known.ok_or_else(|| Error::invalid(path, "name a .png or a .jpg file to draw into"))
}

/// Draws boxes on `photo` and saves it at `path`. Later boxes cover earlier ones.
pub fn draw(
    photo: Photo,
    marks: impl Iterator<Item = BoundingBox>,
    path: &Path,
) -> Result<(), Error> {
    let zoom = (photo.0.width().max(photo.0.height()) / PIXELS_PER_ZOOM).max(1);
    let mut canvas = Canvas { image: photo.0, zoom };
    for BoundingBox { edges, class, caption } in marks {
        let [left, top, right, bottom] = edges.map(|edge| (edge / f64::from(zoom)) as i32);
        let (corner, colour) = (Point::new(left, top), COLOURS[class % COLOURS.len()]);
        let frame = Rectangle::with_corners(corner, Point::new(right, bottom));
        let Ok(()) = frame.into_styled(PrimitiveStyle::with_stroke(colour, 2)).draw(&mut canvas);
        let style = MonoTextStyleBuilder::new()
            .font(&iso_8859_1::FONT_7X13_BOLD)
            .text_color(Rgb888::BLACK)
            .background_color(colour);
        let Ok(_) =
            Text::with_baseline(&caption, corner, style.build(), Baseline::Top).draw(&mut canvas);
    }
    let mut bytes = Cursor::new(Vec::new());
    canvas
        .image
        .write_to(&mut bytes, format(path)?)
        .map_err(|error| Error::invalid(path, error))?;
    Ok(Output::Image.save(path, Access::Owner, bytes.get_ref())?)
}

impl OriginDimensions for Canvas {
    fn size(&self) -> Size {
        Size::new(self.image.width().div_ceil(self.zoom), self.image.height().div_ceil(self.zoom))
    }
}

impl DrawTarget for Canvas {
    type Color = Rgb888;
    type Error = Infallible;

    fn draw_iter<I: IntoIterator<Item = Pixel<Rgb888>>>(
        &mut self,
        pixels: I,
    ) -> Result<(), Infallible> {
        let (area, zoom) = (self.bounding_box(), self.zoom);
        for Pixel(point, colour) in pixels.into_iter().filter(|pixel| area.contains(pixel.0)) {
            for at in 0..zoom * zoom {
                let (x, y) = (point.x as u32 * zoom + at % zoom, point.y as u32 * zoom + at / zoom);
                if let Some(pixel) = self.image.get_pixel_mut_checked(x, y) {
                    *pixel = Rgb([colour.r(), colour.g(), colour.b()]);
                }
            }
        }
        Ok(())
    }
}
