//! Running as the first and only process of a VM, which has no shell, disk or network.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use cloister_net::Network;
use cloister_net::relay::{Parent, Request, port};
use cloister_platform::Settings;
use cloister_platform::process::log_to;
use rustix::mount::{MountFlags, mount};
use rustix::system::{RebootCommand, finit_module, reboot};

use crate::Failure;

/// The folder of kernel modules, which are loaded in the order of their names.
const MODULES: &str = "/modules";
const MOUNTS: [(&str, &str); 4] = [
    ("devtmpfs", "/dev"),
    ("proc", "/proc"),
    ("sysfs", "/sys"),
    ("configfs", "/sys/kernel/config"),
];
const HOST_CID: u32 = 2;
/// How long to wait for the host to start the relay.
const RELAY_WAIT: Duration = Duration::from_secs(60);

/// Writes the log through the relay. Lines are dropped while the relay is down.
struct Log(Parent, Option<UnixStream>);

/// Boots the VM, runs `role`, and powers the VM off when that ends.
pub fn run(role: fn(Settings, Network) -> Result<(), Failure>) -> Result<(), Failure> {
    if std::process::id() != 1 {
        return Err("/init must be the first process of a VM".into());
    }
    let done = boot().and_then(|(parent, text)| {
        let settings = Settings::parse(&text);
        log_to(
            Log(parent.clone(), None),
            settings.as_ref().is_ok_and(|settings| settings.json_logs),
        );
        settings
            .map_err(|problem| format!("the settings are not valid: {problem}").into())
            .and_then(|settings| role(settings, Network::Relayed(parent)))
            .inspect_err(|error| tracing::error!("{error}"))
    });
    if let Err(error) = done {
        let _ = writeln!(io::stderr(), "error: {error}");
        // The last line of the log is still on its way.
        std::thread::sleep(Duration::from_millis(500));
    }
    Ok(reboot(RebootCommand::PowerOff)?)
}

/// Loads modules, mounts file systems and waits for the relay. Returns the relay and the text of
/// the settings.
fn boot() -> Result<(Parent, String), Failure> {
    let mut modules: Vec<_> =
        fs::read_dir(MODULES).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    modules.sort();
    for module in modules {
        // The modules of other TEEs find no device and fail. If a needed one fails, a later step
        // reports its device missing.
        if let Err(error) = finit_module(File::open(&module)?, c"", 0) {
            writeln!(io::stderr(), "{} is not loaded: {error}", module.display()).ok();
        }
    }
    for (kind, path) in MOUNTS {
        if let Err(error) = mount(kind, path, kind, MountFlags::NOSUID | MountFlags::NOEXEC, None) {
            writeln!(io::stderr(), "{path} is not mounted: {error}").ok();
        }
    }

    let no_vsock = |error| {
        format!("there is no vsock ({error}); the VM needs the device, and the image its modules")
    };
    let own = vsock::get_local_cid().map_err(no_vsock)?;
    let launcher = cloister_platform::launcher();
    if let Some(launcher) = launcher {
        let mut stream = vsock::VsockStream::connect_with_cid_port(launcher.cid, launcher.port)?;
        stream.write_all(&[launcher.ready])?;
        stream.read_exact(&mut [0])?;
    }
    let cid = launcher.map_or(HOST_CID, |launcher| launcher.cid);
    let parent = Parent::Vsock { cid, port: port(own) };
    let started = Instant::now();
    loop {
        match parent.call(&Request::Settings) {
            Ok((text, _)) => return Ok((parent, text)),
            Err(error) if started.elapsed() > RELAY_WAIT => {
                return Err(format!("the relay does not answer ({error}); run `cloister relay --cid {own}` on the host").into());
            }
            Err(_) => std::thread::sleep(Duration::from_millis(200)),
        }
    }
}

impl Write for Log {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Self(parent, stream) = self;
        if stream.as_mut().is_none_or(|stream| stream.write_all(line).is_err()) {
            let opened = parent.call(&Request::Log).map(|((), stream)| stream);
            *stream = opened.and_then(|mut stream| stream.write_all(line).map(|()| stream)).ok();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
