"""Run with bpy: save the joints of each file beside it, with y up. `--render` also draws a few frames."""

import sys

import bpy
import numpy as np
from mathutils import Vector


def load(path):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.context.scene.render.fps = 20
    if path.endswith(".bvh"):
        bpy.ops.import_anim.bvh(filepath=path)
    else:
        bpy.ops.import_scene.gltf(filepath=path)
    return next(one for one in bpy.data.objects if one.type == "ARMATURE")


def render(armature, path, frames):
    scene = bpy.context.scene
    bpy.ops.mesh.primitive_plane_add(size=40)
    bpy.ops.object.light_add(type="SUN", rotation=(0.5, 0.3, 0))
    bpy.context.object.data.energy = 4
    bpy.ops.object.camera_add(rotation=(1.4, 0, 1.0))
    scene.camera = bpy.context.object
    scene.render.engine, scene.cycles.samples, scene.cycles.use_denoising = "CYCLES", 6, False
    scene.render.resolution_x, scene.render.resolution_y = 170, 220
    for number, frame in enumerate(frames):
        scene.frame_set(frame)
        root = armature.matrix_world @ armature.pose.bones[0].head
        scene.camera.location = Vector((root.x + 2.7, root.y - 1.73, 1.45))
        scene.render.filepath = f"{path}.{number}.png"
        bpy.ops.render.render(write_still=True)


for path in sys.argv[1:]:
    if path == "--render":
        continue
    armature = load(path)
    joints, skin = [], []
    first, last = map(round, armature.animation_data.action.frame_range)
    for frame in range(first, last + 1):
        bpy.context.scene.frame_set(frame)
        joints.append([armature.matrix_world @ bone.head for bone in armature.pose.bones])
        if body := bpy.data.objects.get("body"):
            body = body.evaluated_get(bpy.context.evaluated_depsgraph_get())
            skin.append(np.mean([body.matrix_world @ one.co for one in body.data.vertices], 0))
    found = {"joints": np.array(joints), "skin": np.reshape(skin, (-1, 3))}
    y_up = {name: values[..., [0, 2, 1]] * [1, 1, -1] for name, values in found.items()}
    np.savez(f"{path}.npz", names=[bone.name for bone in armature.pose.bones], **y_up)
    if "--render" in sys.argv and path.endswith(".glb"):
        render(armature, path, range(30, 54, 3))
