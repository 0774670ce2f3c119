//! Keeps the program's own code from using up the memory that is allowed on top of the budget.
//!
//! For each page that is touched, Linux maps 64 KiB of the program, or up to 2 MiB where the file
//! system caches in large pieces. The RSS then counts code that never runs. Linux never maps past
//! the end of a virtual memory area, so the program's mapping is split into small areas.

#[cfg(target_os = "linux")]
use std::{ffi::c_void, ops::Range, sync::OnceLock};

#[cfg(target_os = "linux")]
use rustix::mm::{Advice, madvise};

/// The size of the areas into which the program's mapping is split.
#[derive(Clone, Copy)]
pub enum Grain {
    /// Areas of 16 KiB.
    Coarse = 16 << 10,
    /// Single pages. That saves a server another 3 MiB, and adds about 35 ms to its start.
    Fine = 4 << 10,
}

/// Splits the program's mapping. Call it at the start of `main`. If it fails, or the system is not
/// Linux, the only effect is a higher RSS.
#[allow(unsafe_code)]
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn map_sparingly(grain: Grain) {
    #[cfg(target_os = "linux")]
    for addresses in unmodified_areas() {
        let size = rustix::param::page_size().max(grain as usize);
        // Neighbours with different advice stay separate.
        for start in addresses.clone().step_by(2 * size) {
            let len = size.min(addresses.end - start);
            // SAFETY: this advice changes no content.
            let _ = unsafe { madvise(start as *mut c_void, len, Advice::LinuxDontDump) };
        }
    }
    unmap_so_far();
}

/// Takes the code that has run so far out of the RSS. What runs again comes back from the file.
#[allow(unsafe_code)]
pub fn unmap_so_far() {
    #[cfg(target_os = "linux")]
    for addresses in unmodified_areas() {
        // SAFETY: nothing has written to these pages, so they come back from the file as they are.
        let _ = unsafe {
            madvise(addresses.start as *mut c_void, addresses.len(), Advice::LinuxDontNeed)
        };
    }
}

/// The areas of the program whose pages still equal the file's. They are looked up once, before
/// they are split into thousands.
#[cfg(target_os = "linux")]
fn unmodified_areas() -> &'static [Range<usize>] {
    static AREAS: OnceLock<Vec<Range<usize>>> = OnceLock::new();
    AREAS.get_or_init(|| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let areas: Vec<_> = maps.lines().filter_map(Area::parse).collect();
        let here = map_sparingly as fn(Grain) as usize;
        let own = areas.iter().find(|area| area.addresses.contains(&here)).map(|area| area.file);
        let wanted = areas.into_iter().filter(|area| area.is_unmodified && Some(area.file) == own);
        wanted.map(|area| area.addresses).collect()
    })
}

#[cfg(target_os = "linux")]
struct Area<'a> {
    addresses: Range<usize>,
    file: [&'a str; 2],
    /// Whether its pages still equal the file's: code, or the constants at the start of the file.
    /// The loader has patched later constants.
    is_unmodified: bool,
}

#[cfg(target_os = "linux")]
impl<'a> Area<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let [range, access, offset, device, inode] =
            *line.split(' ').collect::<Vec<_>>().first_chunk()?;
        let (number, (start, end)) =
            (|hex| usize::from_str_radix(hex, 16).ok(), range.split_once('-')?);
        let is_unmodified =
            inode != "0" && (access == "r-xp" || (access == "r--p" && number(offset)? == 0));
        Some(Self { addresses: number(start)?..number(end)?, file: [device, inode], is_unmodified })
    }
}
