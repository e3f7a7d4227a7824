//! Where the data lives: a plain directory, or an ext4 image that loses its page cache at each crash.
//!
//! The image's file holds only what ext4 has sent to its device. A copy of it, taken while it is mounted and
//! unsynced, is therefore what a kernel panic would have left.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;

const IMAGE_BYTES: u64 = 1 << 30;

pub struct Disk {
    root: TempDir,
    is_mounted: bool,
    crashes: u64,
}

impl Disk {
    pub fn new(loses_cache: bool) -> Self {
        let mut disk = Self { root: crate::common::directory(), is_mounted: false, crashes: 0 };
        std::fs::create_dir(disk.path("mount")).unwrap();
        if loses_cache {
            std::fs::File::create(disk.path("image")).unwrap().set_len(IMAGE_BYTES).unwrap();
            disk.run("mkfs.ext4 -q -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 image").unwrap();
            disk.mount();
        }
        disk
    }

    pub fn data(&self) -> PathBuf {
        self.path("mount/data")
    }

    /// Writes a file and does not sync it. If it survives the next crash, that crash proved nothing.
    pub fn plant_control(&self) {
        std::fs::write(self.control(), "never synced").unwrap();
    }

    /// Call once the broker is dead.
    pub fn crash(&mut self) {
        if self.is_mounted {
            self.run("cp --sparse=always image copy").unwrap();
            self.unmount().unwrap();
            std::fs::rename(self.path("copy"), self.path("image")).unwrap();
            self.mount();
            // Its name may have gone to the disk with one of the broker's syncs.
            assert_eq!(std::fs::read(self.control()).unwrap_or_default(), b"", "the page cache was not lost");
            self.crashes += 1;
        }
    }

    fn control(&self) -> PathBuf {
        self.path(&format!("mount/control-{}", self.crashes))
    }

    fn mount(&mut self) {
        // With ext4's own timer out of the way, only the broker's syncs save anything.
        let mounted = self.run("mount -o loop,commit=600 image mount");
        mounted.unwrap_or_else(|error| panic!("MILLRUN_LOSE_CACHE needs root and a free loop device: {error}"));
        self.is_mounted = true;
    }

    /// Also frees the loop device. The kernel may hold a dead process's files for a moment.
    fn unmount(&mut self) -> Result<(), String> {
        let mut attempts = 0;
        while let Err(error) = self.run("umount mount") {
            attempts += 1;
            if attempts == 200 {
                return Err(error);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        self.is_mounted = false;
        Ok(())
    }

    fn run(&self, line: &str) -> Result<(), String> {
        let words: Vec<_> = line.split(' ').collect();
        match Command::new(words[0]).args(&words[1..]).current_dir(&self.root).output() {
            Ok(output) if output.status.success() => Ok(()),
            Ok(output) => Err(format!("{line}: {}", String::from_utf8_lossy(&output.stderr).trim())),
            Err(error) => Err(format!("{line}: {error}")),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if self.crashes > 0 {
            println!("the page cache was lost {} times, and the control file's bytes with it", self.crashes);
        }
        if self.is_mounted {
            self.unmount().unwrap_or_else(|error| eprintln!("{error}"));
        }
    }
}
