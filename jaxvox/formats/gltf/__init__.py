"""glTF 2.0 (.gltf, .glb): `document` decodes accessors, and `scene` flattens the scene graph."""
