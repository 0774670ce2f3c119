//! JPEG and PNG files as a model's input.

use std::io::BufReader;
use std::path::Path;

use cloister_graph::{DType, Dim, Filter, Port, Preprocess, Resize, Tensor};
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbImage};

use crate::Error;

const MAX_PIXELS: u64 = 128 << 20;

/// Upright, in 8-bit RGB. Transparency is dropped, as PIL and OpenCV drop it.
pub struct Photo(pub(crate) RgbImage);

/// Where a model's input lies in its photo, in pixels: across, then down.
#[derive(Clone, Copy)]
pub struct Region {
    pub start: [f64; 2],
    pub size: [f64; 2],
    /// The size of the photo.
    pub bounds: [f64; 2],
}

/// How an input holds an image.
#[derive(Clone, Copy)]
pub struct Frame {
    pub channels: usize,
    pub channels_last: bool,
    /// Height and width, if the model fixes them.
    pub size: Option<[u32; 2]>,
}

impl Frame {
    /// `[channels, height, width]` or `[height, width, channels]`, perhaps in a batch.
    pub fn of(port: &Port) -> Option<Self> {
        let fixed = |dim: &Dim| if let Dim::Fixed(len) = dim { Some(*len) } else { None };
        let ([_, a, b, c] | [a, b, c]) = &port.shape[..] else { return None };
        let (channels, channels_last, sides) = match (fixed(a), fixed(c)) {
            (Some(channels @ (1 | 3)), _) => (channels, false, [b, c]),
            (_, Some(channels @ (1 | 3))) => (channels, true, [a, b]),
            (None, _) if port.shape.len() == 4 => (3, false, [b, c]),
            _ => return None,
        };
        let [height, width] = sides.map(|dim| u32::try_from(fixed(dim)?).ok());
        Some(Self { channels, channels_last, size: height.zip(width).map(Into::into) })
    }
}

impl Photo {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let file = BufReader::new(cloister_vault::open_regular(path)?);
        let decode = || -> Result<Result<Self, String>, ImageError> {
            let mut decoder = ImageReader::new(file).with_guessed_format()?.into_decoder()?;
            if let Err(problem) = check_size(decoder.dimensions()) {
                return Ok(Err(problem));
            }
            let orientation = decoder.orientation()?;
            let mut image = DynamicImage::from_decoder(decoder)?;
            image.apply_orientation(orientation);
            Ok(Ok(Self(image.into_rgb8())))
        };
        let photo = decode().unwrap_or_else(|error| match error {
            ImageError::Unsupported(_) => {
                Err("it is not a JPEG, PNG, .npy or .npz file; convert it, or save it again".into())
            }
            other => Err(format!("the image cannot be decoded: {other}")),
        });
        photo.map_err(|problem| Error::invalid(path, problem))
    }

    /// A batch of one for `port`. An integer input gets the pixels as they are, less 128 in `int8`.
    pub fn to_tensor(
        &self,
        steps: &Preprocess,
        port: &Port,
        frame: Frame,
    ) -> Result<(Tensor, Region), String> {
        steps.validate()?;
        let resized = self.resized(steps)?;
        let [height, width] = steps.size().unwrap_or([resized.height(), resized.width()]);
        let margin = |from: u32, to: u32| {
            let half = (f64::from(from) - f64::from(to)) / 2.0;
            (if steps.even_margins { half.round_ties_even() } else { half.floor() }) as i64
        };
        let (top, left) = (margin(resized.height(), height), margin(resized.width(), width));
        let bounds = <[u32; 2]>::from(self.0.dimensions()).map(f64::from);
        let zoom =
            [bounds[0] / f64::from(resized.width()), bounds[1] / f64::from(resized.height())];
        let in_photo = |across: f64, down: f64| [across * zoom[0], down * zoom[1]];
        let region = Region {
            start: in_photo(left as f64, top as f64),
            size: in_photo(width.into(), height.into()),
            bounds,
        };
        let outside = if matches!(steps.resize, Resize::Letterbox(_)) { 127.5 } else { 0.0 };
        let value = |channel: usize, y: usize, x: usize| {
            let place = u32::try_from(left + x as i64).ok().zip(u32::try_from(top + y as i64).ok());
            let pixel = place.and_then(|(x, y)| resized.get_pixel_checked(x, y));
            let rgb = pixel.map_or([outside; 3], |pixel| pixel.0.map(f64::from));
            let level = match frame.channels {
                1 => (0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]).round(),
                _ if steps.bgr => rgb[2 - channel],
                _ => rgb[channel],
            };
            let of = |values: &[f64]| values[channel.min(values.len() - 1)];
            match port.dtype {
                DType::Int8 => level - 128.0,
                dtype if !dtype.is_float() => level,
                _ => (level * steps.scale - of(&steps.mean)) / of(&steps.std),
            }
        };

        let (c, h, w) = (frame.channels, height as usize, width as usize);
        let mut shape = if frame.channels_last { vec![h, w, c] } else { vec![c, h, w] };
        if port.shape.len() == 4 {
            shape.insert(0, 1);
        }
        let values = (0..c * h * w).map(|i| match frame.channels_last {
            true => value(i % c, i / c / w, i / c % w),
            false => value(i / (h * w), i / w % h, i % w),
        });
        Ok((Tensor::from_values(port.dtype, shape, values)?, region))
    }

    fn resized(&self, steps: &Preprocess) -> Result<RgbImage, String> {
        let (width, height) = self.0.dimensions();
        let [to_height, to_width] = match steps.resize {
            Resize::None => [height, width],
            Resize::Exact(size) => size,
            Resize::Letterbox([down, across]) => {
                let fitted = |side: u32, to: u32, from: u32| {
                    (u64::from(side) * u64::from(to) / u64::from(from)).max(1)
                };
                [
                    fitted(height, across, width).min(down.into()) as u32,
                    fitted(width, down, height).min(across.into()) as u32,
                ]
            }
            Resize::Bounded([edge, longest])
                if u64::from(width.max(height)) * u64::from(edge)
                    > u64::from(width.min(height)) * u64::from(longest) =>
            {
                let zoom = f64::from(longest) / f64::from(width.max(height));
                [height, width]
                    .map(|side| (f64::from(side) * zoom).round_ties_even().max(1.0) as u32)
            }
            Resize::ShortestEdge(edge) | Resize::Bounded([edge, _]) => {
                [height, width].map(|side| {
                    let scaled = u64::from(side) * u64::from(edge) / u64::from(width.min(height));
                    scaled.try_into().unwrap_or(u32::MAX)
                })
            }
        };
        // The library resizes the height first.
        check_size((to_width.max(width / 4), to_height))?;
        let filter = match steps.filter {
            Filter::Linear => return Ok(self.interpolated(to_width, to_height)),
            Filter::Nearest => FilterType::Nearest,
            Filter::Bilinear => FilterType::Triangle,
            Filter::Bicubic => FilterType::CatmullRom,
            Filter::Lanczos => FilterType::Lanczos3,
        };
        Ok(imageops::resize(&self.0, to_width, to_height, filter))
    }

    fn interpolated(&self, width: u32, height: u32) -> RgbImage {
        let source = |at: u32, to: u32, from: u32| {
            let centre = (f64::from(at) + 0.5) * f64::from(from) / f64::from(to) - 0.5;
            centre.clamp(0.0, f64::from(from - 1)) as f32
        };
        RgbImage::from_fn(width, height, |x, y| {
            let (x, y) = (source(x, width, self.0.width()), source(y, height, self.0.height()));
            imageops::interpolate_bilinear(&self.0, x, y).unwrap_or(image::Rgb([0; 3]))
        })
    }
}

fn check_size((width, height): (u32, u32)) -> Result<(), String> {
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(format!(
            "{width} × {height} pixels are over the limit of {MAX_PIXELS}; crop it"
        ));
    }
    Ok(())
}
