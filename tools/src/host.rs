//! What the machine lets this process have.

use std::fs::{Metadata, Permissions, read_to_string, set_permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The machine's memory, or the tightest limit of any cgroup that the process is in.
pub fn memory_limit() -> u64 {
    let machine = rustix::system::sysinfo();
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let installed = machine.totalram as u64 * u64::from(machine.mem_unit);
    cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).unwrap_or(u64::MAX).min(installed)
}

/// The allocator keeps freed memory for a second, in huge pages. Under load that is up to about this for each core.
const ALLOCATOR_SLACK_BYTES: u64 = 128 << 20;

/// Where the budget has no room for that slack, gives up some speed to be rid of it. Call before any thread starts.
pub(crate) fn fit_allocator(memory_bytes: u64, cores: usize) {
    if memory_bytes < 2 * ALLOCATOR_SLACK_BYTES * cores as u64 {
        // SAFETY: no other thread is reading the allocator's options.
        unsafe { mimalloc::sys::mi_option_set(mimalloc::sys::mi_option_purge_delay, 0) };
        // A kernel that refuses has no huge pages to give.
        let _ = rustix::thread::disable_transparent_huge_pages(true);
    }
}

/// The engine makes its files private. This is for a data directory that somebody else made for it.
pub(crate) fn keep_private(directory: &Path) {
    let close = |found: Metadata| match found.permissions().mode() {
        mode if mode & 0o077 == 0 => Ok(()),
        mode => set_permissions(directory, Permissions::from_mode(mode & !0o077)),
    };
    if let Err(cause) = directory.metadata().and_then(close) {
        tracing::warn!("{}: others may look into it, and its mode could not be changed: {cause}", directory.display());
    }
}

fn cgroup_limit(root: &Path, membership: &str) -> Option<u64> {
    let limits = membership.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, files) = match controllers {
            "" => (root.to_owned(), &["memory.max", "memory.high"][..]),
            "memory" => (root.join("memory"), &["memory.limit_in_bytes"][..]),
            _ => return None,
        };
        // A container sees its own group at the mount's root, whatever its name is outside.
        let levels = Path::new(group.trim_start_matches('/')).ancestors();
        let paths = levels.flat_map(|level| files.iter().map(|file| mount.join(level).join(file)).collect::<Vec<_>>());
        paths.filter_map(|path| read_to_string(path).ok()?.trim().parse().ok()).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        let set = |path: &str, limit: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        };
        set("slice/unit/memory.max", "max\n");
        assert_eq!(cgroup_limit(root.path(), "0::/slice/unit\n"), None);
        set("slice/memory.max", "1000\n");
        assert_eq!(cgroup_limit(root.path(), "0::/slice/unit\n"), Some(1000));
        set("memory/memory.limit_in_bytes", "500\n");
        assert_eq!(cgroup_limit(root.path(), "3:cpu:/x\n2:memory:/docker/outside\n"), Some(500));
    }
}
