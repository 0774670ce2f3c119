//! How a photo becomes the model's input. It travels with the model, and clients apply it.

use std::ops::Not;

use serde::{Deserialize, Serialize};

/// Resize, crop the centre, then `(pixel * scale - mean) / std` on pixels from 0 to 255.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preprocess {
    pub resize: Resize,
    pub filter: Filter,
    /// Height and width.
    pub crop: Option<[u32; 2]>,
    /// Half a pixel of the crop's margin goes to the even side, as in torchvision, and not down.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub even_margins: bool,
    /// Blue comes first, also in `mean` and `std`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub bgr: bool,
    pub scale: f64,
    /// One value, or one for each channel. The same holds for `std`.
    pub mean: Vec<f64>,
    pub std: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Resize {
    None,
    /// Keeps the proportions.
    ShortestEdge(u32),
    /// The shortest edge, unless the longest would then pass the second number.
    Bounded([u32; 2]),
    /// Height and width.
    Exact([u32; 2]),
    /// Fits into this height and width, keeping the proportions, with grey bars.
    Letterbox([u32; 2]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Filter {
    Nearest,
    /// Between the four nearest pixels only, as OpenCV and Darknet do. The others antialias.
    Linear,
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Preprocess {
    pub const MAX_EDGE: u32 = 16_384;
    /// The levels of a 16-bit photo that count as one: 65,535 / 255.
    pub const FINE_LEVELS: f64 = 257.0;

    /// Steps that give levels from 0 to 1.
    pub fn new((resize, crop): (Resize, Option<[u32; 2]>), filter: Filter) -> Self {
        let (scale, mean, std) = (1.0 / 255.0, vec![0.0], vec![1.0]);
        Self { resize, filter, crop, even_margins: false, bgr: false, scale, mean, std }
    }

    /// The same for a photo that is to fill `size`. A square is cut from its centre.
    pub fn filling(size @ [height, width]: [u32; 2]) -> Self {
        let square = (Resize::ShortestEdge(width), Some(size));
        Self::new(
            if height == width { square } else { (Resize::Exact(size), None) },
            Filter::Bilinear,
        )
    }

    /// The height and width of the result, if they do not depend on the photo.
    pub fn size(&self) -> Option<[u32; 2]> {
        match (self.crop, self.resize) {
            (Some(size), _) | (None, Resize::Exact(size) | Resize::Letterbox(size)) => Some(size),
            _ => None,
        }
    }

    pub fn validate(&self) -> Result<(), String> {
        let resize = match self.resize {
            Resize::None => [1, 1],
            Resize::ShortestEdge(edge) => [edge, edge],
            Resize::Bounded(size) | Resize::Exact(size) | Resize::Letterbox(size) => size,
        };
        let mut edges = resize.into_iter().chain(self.crop.into_iter().flatten());
        if let Some(edge) = edges.find(|edge| !(1..=Self::MAX_EDGE).contains(edge)) {
            return Err(format!("an image edge of {edge} is not from 1 to {}", Self::MAX_EDGE));
        }
        if ![&self.mean, &self.std].iter().all(|values| matches!(values.len(), 1 | 3)) {
            return Err("the mean and the standard deviation each need 1 or 3 values".into());
        }
        let mut numbers = self.mean.iter().chain(&self.std).chain([&self.scale]);
        if !numbers.all(|number| number.is_finite()) || self.std.contains(&0.0) {
            return Err("the scale, mean and deviation must be finite, the last not zero".into());
        }
        Ok(())
    }
}
