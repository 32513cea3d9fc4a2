//! Small images, as Docker archives.

use serde_json::json;
use sha2::{Digest, Sha256};

pub struct Image {
    config: Vec<u8>,
    layer: Vec<u8>,
}

impl Image {
    /// The image has one file, with this content.
    pub fn with_file(content: &str) -> Self {
        let layer = pack(&[("file", content.as_bytes())], 0);
        let config = json!({
            "architecture": "amd64",
            "os": "linux",
            "config": {},
            "rootfs": { "type": "layers", "diff_ids": [digest(&layer)] },
        });
        Self { config: config.to_string().into(), layer }
    }

    pub fn id(&self) -> String {
        digest(&self.config)
    }

    pub fn archive(&self) -> Vec<u8> {
        pack(&[("manifest.json", MANIFEST), ("config.json", &self.config), ("layer.tar", &self.layer)], 0)
    }

    /// Anybody who knows the image's configuration can make this archive, which has the image's id.
    pub fn archive_without_layer(&self) -> Vec<u8> {
        pack(&[("manifest.json", MANIFEST), ("config.json", &self.config)], 0)
    }
}

const MANIFEST: &[u8] = br#"[{"Config": "config.json", "Layers": ["layer.tar"]}]"#;

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// Makes a tar archive of these names and contents.
pub fn pack(files: &[(&str, &[u8])], mtime: u64) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(mtime);
        archive.append_data(&mut header, name, *content).unwrap();
    }
    archive.into_inner().unwrap()
}
